"""The provider plugin, `pulumi-resource-trainstack`. It imports neither Pulumi's SDK nor pydantic, to start fast."""
