"""All that differs between the databases. Everything above this speaks one SQL."""
