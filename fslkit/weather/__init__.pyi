from .forward import run_forward_step as run_forward_step
from .forward_service import forward_server as forward_server
from .model import ClientLSTM as ClientLSTM, ServerHead as ServerHead
from .stations import load_stations as load_stations, read_station as read_station
from .targets import is_rain as is_rain, transform_target_scalar as transform_target_scalar
from .task import rain_task as rain_task
