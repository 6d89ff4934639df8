"""Each command's arguments and parse function. `table.COMMANDS` lists the commands."""
