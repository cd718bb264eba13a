"""What a grading run leaves behind: its records, tables, pages and gradebook."""
