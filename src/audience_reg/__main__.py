"""`python -m audience_reg`, which is the same as `audience-reg`."""

from audience_reg.cli import main

if __name__ == "__main__":
    main()
