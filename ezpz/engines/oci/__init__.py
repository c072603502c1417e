"""What Docker and the Podmans share. `holding` and `loading` run on the nodes."""
