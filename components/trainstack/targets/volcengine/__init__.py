"""The Volcengine ML Platform, with vePFS."""
