"""The lifecycle of a run, without Pulumi and without any particular scheduler.

model       the records: a job's definition, its handle, its status
lifecycle   the two pure steps, `resolve` and `decide`
scheduler   the interface that each target implements
service     looks at a scheduler, asks `lifecycle`, and carries out the answer
journal     what has happened, kept outside Pulumi's state
ledger      the list of a stack's runs and queues
"""
