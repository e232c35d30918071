"""Connectors to services: Salesforce, and whatever dlt reaches."""
