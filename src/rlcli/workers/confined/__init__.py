"""The programs that run inside the sandbox, where this folder is all that there is of rlcli.

They use only the standard library, and import each other by relative names.
"""
