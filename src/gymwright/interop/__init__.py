"""Other frameworks' environments as Gyms. Importing this imports none of those frameworks."""
