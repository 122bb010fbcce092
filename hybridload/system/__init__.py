"""Every call that depends on the operating system: cores, memory, files, libraries, the terminal and child processes.

operating_system.py says what each function does, and each system has a file. C++ has its calls behind csrc/system.h.
Child processes import this package too, so it imports nothing slow, and none of hybridload, before it is needed.
"""

import sys

from hybridload.system.operating_system import HUGE_PAGE as HUGE_PAGE
from hybridload.system.operating_system import FolderLock as FolderLock
from hybridload.system.operating_system import System

if sys.platform == "linux":
    from hybridload.system.linux import Linux as _Running
elif sys.platform == "darwin":
    from hybridload.system.macos import MacOs as _Running
elif sys.platform == "win32":
    from hybridload.system.windows import Windows as _Running
else:
    from hybridload.system.posix import Posix as _Running

running: System = _Running()

KNOWS_AVAILABLE_MEMORY = running.knows_available_memory
HAS_FORK = running.has_fork
GPU_OBSTACLE = running.gpu_obstacle

# The machine
default_threads = running.default_threads
has_spare_cpu = running.has_spare_cpu
numa_nodes = running.numa_nodes
cpu_name = running.cpu_name
available_memory = running.available_memory
available_on_node = running.available_on_node
private_memory = running.private_memory
has_nvidia_driver = running.has_nvidia_driver

# Memory
reserve = running.reserve
floats_to_fill = running.floats_to_fill
advise = running.advise
read_in = running.read_in
return_free_memory = running.return_free_memory
share_one_heap = running.share_one_heap

# Files
long_path = running.long_path
naming_problem = running.naming_problem
is_in_use = running.is_in_use
replace = running.replace
delete = running.delete
start_writeback = running.start_writeback
lock_folder = running.lock_folder
open_in_place = running.open_in_place
create_like = running.create_like
create_private = running.create_private
open_private = running.open_private
is_own_file = running.is_own_file
read_once = running.read_once
may_change_unnoticed = running.may_change_unnoticed
write_back = running.write_back
open_files_limit = running.open_files_limit
cache_folder = running.cache_folder
data_folder = running.data_folder
load_library = running.load_library

# The terminal
prepare_terminal = running.prepare_terminal
is_terminal = running.is_terminal
has_input = running.has_input
command_to_join = running.command_to_join
time_format = running.time_format

# Processes
at_fork = running.at_fork
lower_thread_priority = running.lower_thread_priority
start_fork_server = running.start_fork_server
become_child = running.become_child
serve_processes = running.serve_processes
request_worker = running.request_worker
serve_workers = running.serve_workers
is_connected = running.is_connected
limit_memory_growth = running.limit_memory_growth
processor_time_limit = running.processor_time_limit
call_in_child = running.call_in_child
