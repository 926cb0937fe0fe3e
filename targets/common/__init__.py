"""What the templates of every backend use: analyses of problems, and the spelling of C++."""
