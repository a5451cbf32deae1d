"""The stock recipes. Each is a program that prints its rate as JSON."""
