"""The code of the soak's runs. It is shipped as their snapshot."""
