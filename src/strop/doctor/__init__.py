"""`strop doctor`: tries what strop can use on this machine, and says what works and how to cure the rest."""
