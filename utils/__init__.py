"""The machinery under the scripts. It is internal: see docs/architecture.md."""
