"""Frozen, typed settings, what each may do, and how YAML and KEY=VALUE become them."""
