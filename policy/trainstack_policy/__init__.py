"""The policy pack: rules on what a stack may launch. They are offline, and look only at resources' inputs."""
