"""`Worker`: runs that continue by themselves inside a service."""
