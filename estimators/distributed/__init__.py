"""Joins the processes of a cluster, and lets them agree with each other."""
