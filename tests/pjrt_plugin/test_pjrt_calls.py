"""Calls the PJRT C API as its header allows, in ways that jaxlib seldom does."""

import ctypes
import os
from ctypes import CFUNCTYPE, POINTER, addressof, byref, c_int, c_size_t, c_void_p
from unittest import mock

import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxlib import xla_client
from pypjrt._abi import pjrt_0_114 as abi

import stablehlo_lowering
from pjrt_plugin import _plugin
from stablehlo_lowering import program
from tests.compiled_programs import steps_of

ENTRY = CFUNCTYPE(c_void_p, c_void_p)


class PjrtError(Exception):
    pass


def word(address, index=0):
    return ctypes.cast(address, POINTER(c_void_p))[index]


def address_of(value):
    return ctypes.cast(value, c_void_p).value


def filled(kind, **fields):
    struct, types = kind(struct_size=ctypes.sizeof(kind)), dict(kind._fields_)
    for name, value in fields.items():
        is_number = types[name] in (c_int, c_size_t, ctypes.c_uint, ctypes.c_int64)
        setattr(struct, name, value if is_number else ctypes.cast(value, types[name]))
    return struct


def call(name, **fields):
    """Gives the arguments back. Reads an error through its own table, as XLA's helpers may."""
    library = ctypes.CDLL(_plugin.__file__)
    library.GetPjrtApi.restype = c_void_p
    entry = ENTRY(word(library.GetPjrtApi() + abi.VTABLE_OFFSET, abi.SLOT[name]))
    args = filled(getattr(abi, name + "_Args"), **fields)
    if not (error := entry(addressof(args))):
        return args
    table, text, size = (
        abi.PJRT_Error_FunctionTable.from_address(word(error)),
        c_void_p(),
        c_size_t(),
    )
    ctypes.cast(table.message, CFUNCTYPE(None, *[c_void_p] * 3))(error, byref(text), byref(size))
    code = ctypes.cast(table.get_code, CFUNCTYPE(c_int, c_void_p))(error)
    message = ctypes.string_at(text, size.value).decode()
    ctypes.cast(table.destroy, CFUNCTYPE(None, c_void_p))(error)
    raise PjrtError(f"{code} {message}")


@pytest.fixture(scope="module")
def client():
    """The first of three processes. The last is on the same host, and neither of them exists."""
    jax.devices("npu")
    hosts = [(8, os.uname().nodename), (1, "elsewhere"), (1, os.uname().nodename)]
    entries = [f"{count} Ascend910B4 {host}".encode() for count, host in hosts]
    keep, accept = CFUNCTYPE(None, c_void_p)(lambda _: None), ENTRY(lambda _: None)

    @ENTRY
    def get(address):
        args = abi.PJRT_KeyValueGetCallback_Args.from_address(address)
        entry = entries[int(ctypes.string_at(args.key, args.key_size)[-1:])]
        answer = filled(type(args), value=entry, value_deleter_callback=keep)
        args.value, args.value_deleter_callback = answer.value, answer.value_deleter_callback
        args.value_size = len(entry)

    option = filled(abi.PJRT_NamedValue, name=b"num_nodes", name_size=9, type=1)
    option.int64_value = 3
    callbacks = {"kv_get_callback": get, "kv_put_callback": accept}
    made = call("PJRT_Client_Create", create_options=byref(option), num_options=1, **callbacks)
    yield made.client
    call("PJRT_Client_Destroy", client=made.client)


def device(client, number):
    return call("PJRT_Client_LookupDevice", client=client, id=number).device


def options_for(options, ids):
    parsed = xla_client.CompileOptions.ParseFromString(options)
    parsed.device_assignment = xla_client.DeviceAssignment.create(np.array([ids]))
    return parsed.SerializeAsString()


def compile_gather(client, ids):
    """The loaded executable, its program, and its options."""
    mesh, seen = Mesh(jax.devices("npu")[:3], "d"), []
    gather = jax.shard_map(
        lambda x: lax.all_gather(x, "d"), mesh=mesh, in_specs=P("d"), out_specs=P("d")
    )

    def record(code, options, *rest):
        seen.append(
            (code, options, stablehlo_lowering.pipeline.compile_module(code, options, *rest))
        )
        return seen[-1][2]

    with mock.patch.object(stablehlo_lowering, "compile_module", record):
        jax.jit(gather).lower(np.ones(3, np.float32)).compile()
        code, options = seen[0][0], options_for(seen[0][1], ids)
        source = filled(
            abi.PJRT_Program, code=code, code_size=len(code), format=b"mlir", format_size=4
        )
        sizes = {"compile_options": options, "compile_options_size": len(options)}
        loaded = call("PJRT_Client_Compile", client=client, program=byref(source), **sizes)
    return loaded.executable, seen[1][2], options


def test_an_error_can_be_read_through_its_own_table(client):
    with pytest.raises(PjrtError, match="5 There is no npu device 10"):
        device(client, 10)


def test_a_memory_keeps_what_is_attached_to_it(client):
    memory = address_of(call("PJRT_Device_DefaultMemory", device=device(client, 0)).memory)
    table, destroyed = abi.PJRT_Memory_FunctionTable.from_address(word(memory)), []
    get = ctypes.cast(table.get_user_data, CFUNCTYPE(c_void_p, c_void_p, c_void_p))
    attach = ctypes.cast(table.set_user_data, CFUNCTYPE(None, *[c_void_p] * 4))
    destroy = CFUNCTYPE(None, c_void_p)(destroyed.append)
    attach(memory, 1, 10, destroy)
    attach(memory, 1, 20, None)
    assert (get(memory, 1), get(memory, 2), destroyed) == (20, None, [10])


def test_another_processs_device_has_no_default_memory(client):
    with pytest.raises(PjrtError, match="npu:8 belongs to another process"):
        call("PJRT_Device_DefaultMemory", device=device(client, 8))


def test_calls_whose_failure_would_abort_the_framework_succeed(client):
    assert not call("PJRT_Device_CreateAsyncTrackingEvent", device=device(client, 0)).event
    loaded, *_ = compile_gather(client, [0, 1, 2])
    assert not call("PJRT_LoadedExecutable_IsDeleted", executable=loaded).is_deleted
    call("PJRT_LoadedExecutable_Delete", executable=loaded)
    assert call("PJRT_LoadedExecutable_IsDeleted", executable=loaded).is_deleted
    with pytest.raises(PjrtError, match="has been deleted"):
        call("PJRT_LoadedExecutable_Execute", executable=loaded)
    call("PJRT_LoadedExecutable_Destroy", executable=loaded)


def test_processes_of_one_host_get_neighbouring_ranks_and_no_other_order_is_loaded(client):
    loaded, found, options = compile_gather(client, [0, 8, 9])
    assert [x.groups for x in steps_of(found, program.Collective)] == [((0, 2, 1),)]

    inner = call("PJRT_LoadedExecutable_GetExecutable", loaded_executable=loaded).executable
    saved, moved = (
        call("PJRT_Executable_Serialize", executable=inner),
        options_for(options, [0, 9, 8]),
    )
    with pytest.raises(PjrtError, match="spread over the hosts in another way"):
        call(
            "PJRT_Executable_DeserializeAndLoad",
            client=client,
            serialized_executable=saved.serialized_bytes,
            serialized_executable_size=saved.serialized_bytes_size,
            overridden_serialized_compile_options=moved,
            overridden_serialized_compile_options_size=len(moved),
        )
    call("PJRT_Executable_Destroy", executable=inner)
    call("PJRT_LoadedExecutable_Destroy", executable=loaded)


def test_only_devices_of_one_server_are_modelled_as_linked(client):
    def seconds(ids):
        loaded, found, _ = compile_gather(client, ids)
        call("PJRT_LoadedExecutable_Destroy", executable=loaded)
        return sum(row.seconds for row in found.cost.rows)

    # Device 8 is on another host. Device 9 is the ninth of this one, so it starts a new server.
    assert seconds([0, 1, 2]) + 60e-6 < seconds([0, 1, 8]) == pytest.approx(seconds([0, 1, 9]))
