"""`foretype chaos`: steady traffic on a private cluster, while its parts are killed, paused and cut off."""
