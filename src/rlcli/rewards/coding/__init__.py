"""The built-in `code_tests` reward: reading the tests, finding the solution, and running one against the other."""
