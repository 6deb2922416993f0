"""`python -m estimators` is the `estimators` command."""

from estimators.cli import main

if __name__ == "__main__":
    main()
