"""What users write, as frozen models. Nothing here knows Pulumi, a target or the file system."""
