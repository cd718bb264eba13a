"""What the command line does: lays out the course, checks the install, and grades files."""
