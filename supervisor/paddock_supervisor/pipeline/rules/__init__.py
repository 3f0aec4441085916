"""How a call is judged by rules. None of it is loaded until a server has one."""
