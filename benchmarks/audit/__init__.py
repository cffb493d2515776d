"""How much the audit finds: in a corpus of planted flaws, and in graders that others wrote."""
