"""`fit`: from pictures and questions to the best run, through ordinary stores and runs."""
