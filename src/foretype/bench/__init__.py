"""`foretype bench`: workloads for any server, and studies of Foretype's own parts."""
