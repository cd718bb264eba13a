"""From a download to each student's statements. Nothing is run here."""
