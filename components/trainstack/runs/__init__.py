"""The lifecycle of a run, without Pulumi and without any particular scheduler."""
