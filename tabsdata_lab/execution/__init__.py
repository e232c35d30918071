"""Registration, plans, transactions and workers."""
