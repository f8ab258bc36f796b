"""Which editor a request is from, and what is remembered of it: its windows, anchors and suggestions."""
