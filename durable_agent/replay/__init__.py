"""Trying today's code on a recorded run, with each call answered from the record."""
