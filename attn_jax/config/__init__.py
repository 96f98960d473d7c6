"""Frozen, typed settings (`schema`), and how YAML and KEY=VALUE become them (`loading`)."""
