"""`foretype bench`: workloads for any server, and the accuracy of each arithmetic."""
