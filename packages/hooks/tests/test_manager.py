import copy
import sys
import threading

import pytest
from torch import nn

from trainrig.hooks import HookManager


def test_calls_hooks_in_order_and_ignores_their_results():
    manager, calls = HookManager(), []
    manager.register_hook(lambda *call: calls.append(("a", *call)) or "ignored")
    manager.register_hook(lambda *call: calls.append(("b", *call)))
    assert manager(1) is None
    manager(x=None)
    assert all(isinstance(call[1], nn.Module) for call in calls)
    assert [(name, args, value) for name, _, args, value in calls] == [
        ("a", (1,), 1),
        ("b", (1,), 1),
        ("a", (), None),
        ("b", (), None),
    ]


def test_handles_and_ids():
    manager = HookManager()
    assert manager
    first = manager.register_hook(print)
    assert (first.manager, first.hook_id, manager.hooks) == (manager, 0, {0: print})
    first.remove()
    first.remove()
    with manager.register_hook(print) as second:
        assert list(manager.hooks) == [second.hook_id] == [1]
        assert copy.deepcopy(manager).hooks == {1: print}
    assert (manager.hooks, manager.history_counter) == ({}, 2)


def test_close_is_remove():
    manager = HookManager()
    first, second = manager.register_hook(print), manager.register_hook(print)
    first.close()
    first.close()
    assert list(manager.hooks) == [second.hook_id]


def test_changes_to_the_hooks_dict_take_effect():
    manager, calls = HookManager(), []
    manager(0)
    manager.hooks[7] = lambda module, args, value: calls.append(value)
    manager(1)
    manager.hooks.clear()
    manager(2)
    assert calls == [1]


def test_an_exception_skips_later_hooks_and_removes_none():
    manager, calls = HookManager(), []
    manager.register_hook(lambda module, args, value: 1 / value)
    manager.register_hook(lambda module, args, value: calls.append(value))
    with pytest.raises(ZeroDivisionError):
        manager(0)
    manager(1)
    assert calls == [1]


def test_a_hook_may_remove_itself_add_another_and_call_the_manager():
    manager, calls = HookManager(), []

    def once(module, args, value):
        handle.remove()
        manager.register_hook(lambda module, args, value: calls.append(value))
        manager("inner")

    handle = manager.register_hook(once)
    manager("outer")
    manager("next")
    assert calls == ["inner", "next"]


def test_global_module_hooks_do_not_fire():
    manager, calls = HookManager(), []
    manager.register_hook(lambda module, args, value: calls.append(value))
    with nn.modules.module.register_module_forward_hook(lambda *call: "changed"):
        manager("payload")
    assert calls == ["payload"]


def test_threads_lose_no_registration():
    manager = HookManager()

    def work():
        for _ in range(200):
            manager.register_hook(lambda *call: None)
            with manager.register_hook(lambda *call: None):
                manager(0)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        threads = [threading.Thread(target=work) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert (len(manager.hooks), manager.history_counter) == (800, 1600)


def test_bad_arguments():
    manager = HookManager()
    with pytest.raises(TypeError, match="callable"):
        manager.register_hook(3)
    with pytest.raises(TypeError, match="exactly one value"):
        manager()
    with pytest.raises(TypeError, match="exactly one value"):
        manager(1, x=2)
