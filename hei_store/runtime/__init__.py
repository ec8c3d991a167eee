"""What the other layers need of the process: threads, forks, new files and progress bars."""
