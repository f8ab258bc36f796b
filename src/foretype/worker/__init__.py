"""What prefill and decode workers share as services."""
