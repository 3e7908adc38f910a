"""The provider plugin, `pulumi-resource-trainstack`. It has one handler for each kind of resource."""

import os

# gRPC reads these when it is imported. Its fork handlers print warnings and can hang, and we only fork in order to
# exec.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
