"""Starts stdio commands with few privileges, and ends all that they start."""

from .account import Account, Users
from .failure import CannotStart
from .homes import Homes
from .init import leave_process_one, report_ready_to_init
from .launcher import Launcher
from .server import ServerProcess

__all__ = [
    "Account",
    "CannotStart",
    "Homes",
    "Launcher",
    "ServerProcess",
    "Users",
    "leave_process_one",
    "report_ready_to_init",
]
