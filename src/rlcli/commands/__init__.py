"""What each command does. Here a `Config` is checked and resolved into specs, and nothing below takes one."""
