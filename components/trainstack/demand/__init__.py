"""What a job asks of a scheduler, read from what is sent to it. The ledger lists it, and the policy pack judges it."""
