"""Customers, a careless model, deploys and an operator, in random order. An oracle knows what each customer wants."""
