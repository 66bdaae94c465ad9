"""Whatever its Python reads or does, a compiled call equals the plain call.

Each program is a script whose first part defines `f`. It is called four times, so that it replays if it can. Then
each further part runs, with three more calls after it. What `f` returns and `seen` holds must be as in the plain run.
"""
# ruff: noqa: E501

import importlib.util
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from scripts import PRELUDE, assert_same, flat

import minigrad as mg
from minigrad.jit.proof.allowed import PASSES_NAMES_ON, TRUST

# These are replayed in the end.
REPLAYED = {
    "a kernel that takes more indices": """
        undo.append(mg.register_kernel('gather', 'cpu', lambda x, index, dim: np.take_along_axis(x, index, dim)).remove)
        f = lambda x: (x.cpu() * 2).gather(0, mg.tensor([0, -1], device='cpu')) + 1""",
    "model and optimizer made anew": """
        model, opt = training()
        def f(x):
            (loss := model(x).square().sum()).backward()
            opt.step(), opt.zero_grad()
            return loss
        ---
        seen.append(model.weight)
        model, opt = training()
        ---
        opt = mg.optim.Adam(model.parameters())""",
    "global": "w = 1\nf = lambda x: x * w\n---\nw = 5\n---\nw = 5.0\n---\nw = -0.0\n---\nw = 0.0",
    "namespace": "args = argparse.Namespace(aux=1)\nf = lambda x: x * args.aux\n---\nargs.aux = 5",
    "simple namespace": "a = types.SimpleNamespace(w=1.0)\nf = lambda x: (x * a.w, str(a))\n---\na.w = 2.0\n---\na.w = 3.0",
    "dict": "config = {'w': 1}\nf = lambda x: x * config['w'] + len(config)\n---\nconfig['w'] = 5\n---\nconfig[0] = 0",
    "an attribute set by code that Python has specialised": """
        class Config: pass
        def put(config, w): config.w = w
        config, other = Config(), Config()
        put(config, 1), vars(other), [put(other, i) for i in range(100)]
        f = lambda x: x * config.w
        ---
        put(config, 2)
        ---
        put(config, 3)""",
    "an entry changes after others that are not read": """
        config = types.ModuleType('config')
        config.w, config.unread = 1, 0
        f = lambda x: x * config.w
        ---
        config.unread = 1
        ---
        config.w = 2""",
    "a class is renamed": """
        class A: pass
        f, rename = lambda x: x * ord(A.__name__[-1]), vars(type)['__name__'].__set__
        ---
        A.__name__ = 'name' + str(1)
        ---
        rename(A, 'name' + str(1))
        ---
        rename(A, 'other'), rename(A, 'name' + str(2))""",
    "order of a dict": "d = {'a': 1, 'b': 2}\nf = lambda x: x * next(iter(d.values()))\n---\nd['a'] = d.pop('a')",
    "closure": """
        def make():
            w = 1
            def change(new):
                nonlocal w
                w = new
            return (lambda x: x * w), change
        f, change = make()
        ---
        change(5)""",
    "helper defined again": "def g(x): return x + 1\nf = lambda x: g(x)\n---\ndef g(x): return x * 7",
    "code replaced": "def g(x): return x + 1\nf = lambda x: g(x)\n---\ng.__code__ = (lambda x: x * 7).__code__",
    "defaults": """
        def g(x, a=[1], *, b=2): return x * a[0] + b
        f = lambda x: g(x)
        ---
        g.__defaults__[0][0] = 3
        ---
        g.__defaults__ = ([4],)
        ---
        g.__kwdefaults__['b'] = 9""",
    "vars of a compiled function": """
        g = wrap(lambda x: x * g.w)
        g.w = 1
        f = functools.wraps(g)(lambda x: g(x) + f.w)
        ---
        vars(g)['w'] = 5
        ---
        g.__dict__ = {'w': 7}""",
    "a tensor gets its first attributes": "t = mg.ones(3)\nf = lambda x: x * t * getattr(t, 'w', 1)\n---\nt.__dict__ = {'w': 5}",
    "the standard library patched under a layer": """
        import minigrad.nn.init
        undo.append(lambda sqrt=math.sqrt: setattr(math, 'sqrt', sqrt))
        w = mg.zeros(2, 3)
        f = lambda x: nn.init.xavier_uniform_(w) @ x
        ---
        math.sqrt = abs""",
    "an op that uses only its arguments": """
        op = user_op(lambda xp, a, *, low: xp.maximum(a, math.pi + low[0]) + np.float32(len(a)), lambda x, *, low: x)
        f = lambda x: op(x * 2, low=(1,)) + op(x * 2, low=(1,))""",
    "a kernel without state, and backward inside try": """
        undo.append(mg.register_kernel('matmul', 'cpu', lambda a, b, **attrs: a @ b).remove)
        model = nn.Linear(3, 3).cpu()
        def f(x):
            loss = model(x.cpu()[None]).square().sum()
            try: loss.backward()
            except RuntimeError: return None
            return model.weight.grad * 1""",
    "ids picked by a tensor": "data, n = mg.arange(8), mg.tensor(0)\nf = lambda x: data[n] + data[x.argmax()]\n---\nn += 3",
    "NumPy's print options": """
        undo.append(lambda: np.set_printoptions(legacy=False))
        a, f = np.float32(1.5), lambda x: x * len(repr(a))
        ---
        np.set_printoptions(legacy='1.13')""",
    "keys that only C asks for": """
        class Row:
            def __getitem__(self, key): return 1
        row, names = Row(), {'a': 0}
        row.keys, f = names.keys, lambda x: x * len(dict(row))
        ---
        names['b'] = 0""",
    "a stand-in for cuda": """
        undo.append(lambda cuda=mg.Tensor.cuda: setattr(mg.Tensor, 'cuda', cuda))
        mg.Tensor.cuda, model = lambda self: self, nn.Linear(3, 2)
        f = lambda x: F.gelu(model(x.cuda())).sum()
        after = lambda loss: loss.backward() or seen.append(model.bias.grad.clone())""",
    "a call that fails before it starts": """
        def g(x, scale): return x * scale
        def f(x):
            try: return g(x)
            except TypeError: return x * len(repr(g).split()[1])
        ---
        g.__qualname__ = 'longer'
        ---
        g.__defaults__ = (3,)
        ---
        g.__defaults__ = None
        ---
        g.__code__ = (lambda x: x * 2).__code__""",
    "a keyword default that was missing": """
        def g(x, *, a, b=1): return x * a
        def f(x):
            try: return g(x)
            except TypeError: return x + 0
        ---
        g.__kwdefaults__['a'] = 3""",
    "defaults of a decorated library function": """
        inner, f = F.leaky_relu.__wrapped__, lambda x: F.leaky_relu(x)
        undo.append(lambda old=inner.__defaults__: setattr(inner, '__defaults__', old))
        ---
        inner.__defaults__ = 0.5, *inner.__defaults__[1:]""",
    "a list is popped beside a set": "skip = {1}\nf = lambda x: [x, x * 2].pop() * len(skip)",
    "a NumPy integer as an argument": """
        undo.append(lambda old=np.seterr(all='ignore'): np.seterr(**old))
        arguments = lambda: (x, np.int64(0))
        def f(x, n):
            try: return x * float(min(1 / n, 3))
            except FloatingPointError: return x + 0
        ---
        np.seterr(all='raise')""",
    "a NumPy float in a closure": """
        undo.append(lambda old=np.seterr(all='ignore'): np.seterr(**old))
        def make(w):
            def f(x):
                try: return x * float(min(1 / w, 3))
                except FloatingPointError: return x + 0
            return f
        f = make(np.float64(0))
        ---
        np.seterr(all='raise')""",
    "a library function changed in place": """
        undo.append(lambda old=F.gelu.__code__: setattr(F.gelu, '__code__', old))
        undo.append(lambda: mg.Tensor.add.__kwdefaults__.update(alpha=1))
        f = lambda x: F.gelu(x).add(x)
        ---
        mg.Tensor.add.__kwdefaults__['alpha'] = 3
        ---
        F.gelu.__code__ = (lambda input, approximate='none': input * 2).__code__""",
    "an index out of an op of the user's": """
        op = user_op(lambda x: np.abs(x) - 1)
        f = lambda x: x[op(x).long()]""",
    "an attribute moves to the next object": """
        a, b = types.SimpleNamespace(lr=1), types.SimpleNamespace(boost=3, wd=0)
        f = lambda x: x * getattr(a, 'boost', 1) + b.wd
        ---
        a.boost = b.boost
        del b.boost""",
    "attributes set again in another order": """
        class Config: pass
        first, c = Config(), Config()
        first.a = first.b = 0
        c.b, c.a = False, True
        f = lambda x: x * (2 if c.a else 3) + c.b
        ---
        vars(c).clear(), vars(c).update(b=True, a=False)""",
    "a submodule by its path": """
        class Net(nn.Module):
            act = nn.ReLU()
        net = Net()
        f = lambda x: net.get_submodule('act')(x)
        ---
        Net.act = nn.Tanh()""",
    "a device of the user's": "class Shelf(mg.Device): pass\nd = Shelf('shelf')\nd.w = 2\nf = lambda x: x * d.w\n---\nd.w = 3",
    "annotations": "class K: a: int\nf = lambda x: x * sum(map(len, map(list, filter(lambda v: type(v) is dict, vars(K).values()))))\n---\nK.__annotations__['b'] = int",
    "a group compared with a defaultdict": """
        model, opt = training()
        old = collections.defaultdict(int, opt.param_groups[0])
        f = lambda x: x * (1 if old == opt.param_groups[0] else 2)
        ---
        opt.param_groups[0]['lr'] = 0.5""",
    "a special method that was None": """
        class K: __len__ = None
        k = K()
        def f(x):
            try: return x * len(k)
            except TypeError: return x * 2
        ---
        K.__len__ = lambda self: 5""",
    "what no_grad wraps": """
        g = mg.no_grad()(lambda x: x + 1)
        f = lambda x: g(x)
        ---
        next(cell for cell in g.__closure__ if cell.cell_contents is g.__wrapped__).cell_contents = lambda x: x * 7""",
    "a partial set again": "g = functools.partial(max, 2)\nf = lambda x: x * g(1)\n---\ng.__setstate__((max, (5,), {}, None))",
    "the fields of a dataclass": """
        K = dataclasses.make_dataclass('K', [('a', int, 2)])
        f = lambda x: x * dataclasses.fields(K)[0].default
        ---
        dataclasses.fields(K)[0].default = 5""",
    "a deque's limit": "d = collections.deque([1], 2)\nf = lambda x: x * d.maxlen\n---\nd.__init__([1], 5)",
    "a dtype that NumPy looks up": "class K: dtype = np.dtype('i4')\nk = K()\nf = lambda x: x * np.zeros(1, k).itemsize\n---\nK.dtype = np.dtype('i2')",
    "a module's __getattr__": "m, d = types.ModuleType('m'), {'w': 1}\nm.__getattr__ = d.get\nf = lambda x: x * m.w\n---\nd['w'] = 3",
    "a listener to the collector, and the caller's garbage": """
        import gc
        gc.callbacks.append(listener := lambda *event: None)
        undo.append(lambda: gc.callbacks.remove(listener))
        class Scope:
            def __init__(self): self.itself = self
            def __del__(self): pass
        f, arguments = lambda x: x * 2, lambda: (Scope(), x)[1:]""",
    "argmax replaced": """
        mg.register_op('argmax', infer_meta=mg.core.op.OPS['argmax'].infer_meta, replace=True,
                       forward=lambda x, *, dims: np.argmin(x, dims[0], keepdims=True))
        f = lambda x: x[x.argmax(0, True)]""",
    "an operator of Tensor changed in place": """
        undo.append(lambda old=mg.Tensor.__len__.__code__: setattr(mg.Tensor.__len__, '__code__', old))
        f = lambda x: x * len(x)
        ---
        mg.Tensor.__len__.__code__ = (lambda self: 7).__code__""",
    "attributes of a library function": """
        undo.append(lambda old=F.relu.__doc__: (vars(F.relu).pop('gain'), setattr(F.relu, '__doc__', old)))
        g = mg.no_grad()(lambda x: x + 1)
        f = lambda x: g(x) * getattr(F.relu, 'gain', 1) + len(F.relu.__doc__ or '') + len(g.__name__)
        ---
        F.relu.gain = 3
        ---
        F.relu.__doc__ = 'other'
        ---
        g.__name__ = 'g'""",
    "a library class renamed": """
        undo.append(lambda: setattr(nn.Tanh, '__name__', 'Tanh'))
        layer = nn.Tanh()
        f = lambda x: layer(x) * len(type(layer).__name__)
        ---
        nn.Tanh.__name__ = 'Squash'""",
    "another error is caught": """
        ids = mg.tensor([1, 2])
        def f(x):
            try: return x[ids] * 2
            except (KeyError, MemoryError): return x
            except KeyboardInterrupt: return -x""",
    "a bad index cannot be caught": """
        table, ids = mg.randn(4, 3), mg.tensor([1, 2])
        def f(x):
            try:
                with mg.no_grad():
                    return F.embedding(ids, table) * x
            finally:
                x * 2""",
    "attribute of a function": "def g(x): return x * g.w\ng.w = 1\nf = lambda x: g(x)\n---\ng.w = 5",
    "attributes of wrapped functions": """
        g, h = wrap(lambda x: x * g.w), mg.no_grad()(lambda x: x + h.w)
        p = functools.partial(abs)
        g.w = h.w = p.w = 1
        f = lambda x: h(g(x)) * p.w
        ---
        g.w = 2
        ---
        h.w = 3
        ---
        p.w = 4""",
    "getattr of a call's result": "c = Scaled(w=1)\npart = lambda name: c\nf = lambda x: x * getattr(part('train'), 'w', 1)\n---\nc.w = 5",
    "attribute of a module": """
        config = types.ModuleType("config")
        config.w = 1.0
        f = lambda x: x * config.w / float(np.sqrt(x.shape[-1]))
        ---
        config.w = 5.0""",
    "Function": """
        class Scale(mg.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.round())
            backward = staticmethod(lambda ctx, g: g * k)
        k, w = 1, mg.ones(3, requires_grad=True)
        f = lambda x: mg.autograd.grad(Scale.apply(x * w).sum(), w)
        ---
        k = 2""",
    "containers with more to them": """
        class Base: __slots__ = ("w",)
        @dataclasses.dataclass
        class Config(Base): a: int = 0
        @dataclasses.dataclass
        class Output(collections.OrderedDict): a: int = 0
        ordered, config, output, default = collections.OrderedDict(), Config(), Output(), collections.defaultdict(int)
        ordered.w = config.w = output["w"] = 1
        arguments = lambda: (x, ordered, config, output)
        f = lambda x, a, b, c: x * a.w + b.w + c["w"] * default.default_factory()
        ---
        ordered.w = 2
        ---
        config.w = 3
        ---
        output["w"], default.default_factory = 4, lambda: 7""",
    "view of a tensor whose data is replaced": """
        base = mg.zeros(3)
        view = base[:2]
        f = lambda x: base.add_(1)[:2] + view
        ---
        base.data = mg.ones(3)
        seen.append(view.tolist() == [4, 4] or 1 / 0)""",
    "class and slots of a tensor": """
        class T(nn.Parameter):
            scale = 2
        class S(nn.Parameter):
            __slots__ = ("s",)
        x, p = T(x, False), S(x, False)
        p.s, f = 1, lambda x: x * x.scale + p.s
        ---
        T.scale = 5
        ---
        p.s = 3""",
    "a module with a standard name, behind a decorator": """
        statistics = types.ModuleType("statistics")
        exec("w = 1; g = lambda x: x * w", vars(statistics))
        f = mg.no_grad()(statistics.g)
        ---
        statistics.w = 5""",
    "a group read in other ways": """
        group = training()[1].param_groups[0]
        saved = dict(group)
        f = lambda x: x * (group == saved)
        ---
        group["lr"] = 0.5
        ---
        f.__code__ = (lambda x: x * type({}).get(group, "lr")).__code__
        ---
        group["lr"] = 0.25""",
    "data under a name with two underscores": """
        class Config:
            def __init__(self): self.__dict__["__data"] = {"w": 1}
            def __getattr__(self, name): return self.__dict__["__data"][name]
        c, f = Config(), lambda x: x * c.w
        ---
        vars(c)["__data"]["w"] = 5""",
    "dataclass with a descriptor as the result": """
        class Doubled:
            def __get__(self, owner, kind): return owner._y
            def __set__(self, owner, y): owner._y = y * 2
        @dataclasses.dataclass
        class Out: y: object
        Out.y, f = Doubled(), lambda x: Out(x)
        after = lambda out: seen.append(out.y)""",
    "callable object and method compiled twice": """
        class Scale:
            w = 1
            def __call__(self, x): return self.times(x)
            times = wrap(wrap(lambda self, x: x * self.w))
        g = wrap(Scale())
        f = lambda x: g(x) + g.w
        ---
        g.w = 3""",
    "scaler, with a schedule outside": """
        (model, opt), scaler = training(), mg.amp.GradScaler(x.device, 4.0)
        scheduler = mg.optim.lr_scheduler.ExponentialLR(opt, 0.5)
        def f(x):
            scaler.scale(model(x).sum()).backward()
            scaler.step(opt), scaler.update(), opt.zero_grad()
            return model.bias * 1
        after = lambda y: scheduler.step()""",
    "builtin shadowed": "f = lambda x: x * abs(-2)\n---\nabs = lambda n: n",
    "forward patched": """
        class M(nn.Module):
            def forward(self, x): return x + 1
        class N(nn.Module):
            def forward(self, x): return x - 9
        f = nn.Sequential(M())
        ---
        M.forward = lambda self, x: x * 2
        ---
        f[0].__class__ = N
        ---
        f[0].forward = lambda x: x * 3
        ---
        f.append(nn.ReLU())""",
    "classes that the engine hands out, patched": """
        Picked, Cpu = type(x.topk(1)), type(x.cpu().device)
        for cls, name in (mg.Size, 'numel'), (Picked, 'values'), (Cpu, 'describe'):
            undo.append(functools.partial(setattr, cls, name, vars(cls)[name]))
        undo.append(lambda: delattr(type(x.dtype), 'scale'))
        Cpu.describe, type(x.dtype).scale = lambda self: 1, 3
        f = lambda x: x.topk(2).values * x.shape.numel() * x.meta.dtype.scale * x.cpu().device.describe()
        ---
        mg.Size.numel = lambda self: 9
        ---
        Picked.values = property(lambda self: self[1])
        ---
        type(x.dtype).scale = 7
        ---
        Cpu.describe = lambda self: 2""",
    "a library function edited in place": """
        layer, cell, items = nn.Sequential(nn.Tanh()), nn.Tanh.forward.__closure__[0], nn.Sequential._items
        undo.append(functools.partial(setattr, cell, 'cell_contents', cell.cell_contents))
        undo.append(functools.partial(setattr, items, '__code__', items.__code__))
        f = lambda x: layer(x) * 2
        ---
        cell.cell_contents = nn.Sigmoid.forward.__wrapped__
        ---
        items.__code__ = (lambda self: {}).__code__""",
    "the class of the package": """
        undo.append(lambda: setattr(mg, '__class__', types.ModuleType))
        f = lambda x: mg.exp(x)
        ---
        class Patched(types.ModuleType): exp = property(lambda self: mg.sin)
        mg.__class__ = Patched""",
    "the order underneath an OrderedDict": """
        table = collections.OrderedDict(a=1, b=2)
        f = lambda x: x * [*dict.values(table)][0]
        ---
        del table['a']; table['a'] = 1; table.move_to_end('b')""",
    "library patched": """
        layer, old = nn.Tanh(), nn.Tanh.forward
        f = lambda x: layer(x).my_method()
        mg.Tensor.my_method = lambda x: x + 1
        undo += [lambda: setattr(nn.Tanh, 'forward', old), lambda: delattr(mg.Tensor, 'my_method')]
        ---
        mg.Tensor.my_method = lambda x: x + 2
        ---
        nn.Tanh.forward = lambda self, x: x""",
    "class default": """
        class M(nn.Module):
            temperature = 1.0
            def forward(self, x): return x / self.temperature
        f = M()
        ---
        M.temperature = 2.0
        ---
        f.temperature = 5.0
        ---
        del f.temperature""",
    "getattr and hasattr": """
        class M(nn.Module):
            def forward(self, x):
                x = x * getattr(self, "w", 1.0)
                return self.lora(x) if hasattr(self, "lora") else x
        f = M()
        ---
        f.w = 5.0
        ---
        f.lora = nn.Linear(3, 3)""",
    "computed name": """
        m, name = Scaled(w1=1, w2=2, act="relu"), 1
        f = lambda x: getattr(F, m.act)(x) * getattr(m, f"w{name}")
        ---
        m.w1 = 5
        ---
        name, m.act = 2, "silu" """,
    "vars": "m = argparse.Namespace(a=1)\nf = lambda x: x * sum(vars(m).values())\n---\nm.a = 2\n---\nm.b = 5",
    "format": "m = Scaled(a=1)\nf = lambda x: x * int('{0.a}'.format(m))\n---\nm.a = 2",
    "containers on a module": """
        @dataclasses.dataclass(slots=True)
        class Slots:
            w: float
        m = Scaled(s={1}, o=collections.OrderedDict(a=1, b=2), d=Slots(1.0), n=np.ones(3, np.float32), q=collections.deque([1]))
        m.cfg = types.SimpleNamespace(loss=types.SimpleNamespace(w=1))
        f = lambda x: x * sum(m.s) + [*m.o.values()][0] * m.d.w + mg.tensor(m.n) * m.cfg.loss.w + m.q[0]
        ---
        m.s.add(4)
        ---
        m.o.move_to_end("a")
        ---
        m.d.w = 3.0
        ---
        m.n[1] = 7
        ---
        m.cfg.loss.w = 5
        ---
        m.q.appendleft(8)""",
    "property, partial and enum": """
        class Mode(enum.Enum):
            A, B = 1, 2
        class C:
            _w, mode = 1, Mode.A
            w = property(lambda self: self._w)
        c, table = C(), [1]
        g = functools.partial(lambda table, x: x * table[0], table)
        f = lambda x: g(x) * c.w + (c.mode is Mode.A)
        ---
        c._w = 2
        ---
        table[0] = 3
        ---
        c.mode = Mode.B""",
    "attribute of a tensor": "p = mg.ones(3)\nf = lambda x: x * p * getattr(p, 'scale', 1)\n---\np.scale = 2\n---\np.scale = 3",
    "shape of a tensor that no op reads": "p = mg.ones(2)\nf = lambda x: x * len(p) + p.requires_grad\n---\np.data = mg.ones(5)\n---\np.requires_grad_()",
    "argument's attribute": "c = Scaled(w=1)\narguments = lambda: (x, c)\nf = lambda x, c: x * c.w\n---\nc.w = 5\n---\nc = Scaled(w=7)",
    "array and set as arguments": """
        a, s = np.ones(3, np.float32), {1}
        arguments = lambda: (a, s)
        f = lambda a, s: mg.tensor(a) * len(s)
        ---
        a[0] = 5
        ---
        s.add(2)""",
    "which tensor is the argument": "w = mg.ones(3)\nf = lambda x: x * (2 if x is w else 3)\n---\nx = w\n---\nx = w.detach()",
    "dtype as an argument": """
        arguments = lambda: (x, d)
        d, f = mg.float32, lambda x, d: (x.to(d) * (2 if x.dtype == d else 3), d)
        ---
        d = mg.float16""",
    "two tensors with one value": "a, b = mg.ones(3), mg.zeros(3)\nb.copy_(a)\nf = lambda x: a * 2 + b\n---\nb += 5",
    "returned view": """
        base = mg.zeros(2, 3)
        def f(x):
            made = x * 2
            return base[0], made, made[1:], x[:1], base.detach()
        def after(row, made, tail, head, alias):
            row += 1; tail += 10; head -= 1; alias[1] += 2
            seen.append([base.tolist(), made.tolist(), x.tolist()])""",
    "mask built on first use": """
        class M(nn.Module):
            table = None
            def forward(self, x):
                if self.table is None:
                    self.table = mg.arange(3.0) + 1
                return x * self.table
        f = M()
        ---
        f.table = None
        ---
        f.table += 1""",
    "state carried in an attribute": """
        m, h = Scaled(total=mg.zeros(3)), mg.zeros(3)
        m.register_buffer("count", mg.zeros(()))
        def f(x):
            global h
            m.total, m.count, h = m.total + x, m.count + 1, (h + x).tanh()
        after = lambda: seen.append([m.total, m.count, h])
        ---
        m.total = mg.ones(3)
        ---
        h = m.total""",
    "learning rate": """
        model, opt = training()
        def f(x):
            model(x).sum().backward()
            opt.step(), opt.zero_grad()
            return model.bias * 1, {**opt.param_groups[0]}["lr"]
        ---
        opt.param_groups[0]["lr"] = 0.5""",
    "hook that reads a global": """
        w, scale = mg.ones(3, requires_grad=True), 1
        f = lambda x: mg.autograd.grad((w * x).sum(), w)
        ---
        handle = w.register_hook(lambda g: g * scale)
        ---
        scale = 5
        ---
        handle.remove()""",
    "op of one's own": """
        scale = [1]
        op = mg.register_op("scaled", infer_meta=lambda x: x, forward=lambda x: x * scale[0], composite=True, replace=True)
        f = lambda x: op(x)
        ---
        scale[0] = 5""",
    "compiled function inside": "w = 1\ninner = wrap(lambda x: x * w)\nf = lambda x: inner(x) + 1\n---\nw = 5",
    "context manager and generator": """
        w = [1]
        @contextlib.contextmanager
        def scaled():
            yield w[0]
        def f(x):
            with scaled() as n:
                return sum(x * i for i in range(n + 1))
        ---
        w[0] = 3""",
    "seed inside": "def f(x):\n    mg.manual_seed(s)\n    return mg.rand(3)\ns = 1\nafter = lambda y: seen.append(mg.rand(1))\n---\ns = 2",
    "result that is an object from outside": "d = [1]\nf = lambda x: (x + 1, d)\nafter = lambda y, e: seen.append(e is d)",
    "a number as an operand": """
        w, m = 0.5, Scaled(t=2.0)
        f = lambda x: w * x + x / m.t - w
        def after(y):
            global w
            w, m.t = w * 1.5, m.t + 1
        ---
        m.t = 3
        ---
        m.t = np.float64(2)""",
}
# These must run their Python.
RERUN = {
    "a class registered as a sequence": """
        class K:
            def __len__(self): return 0
        k = K()
        def f(x):
            match k:
                case []: return x * 2
            return x * 3
        ---
        collections.abc.Sequence.register(K)""",
    "an import from a package": """
        undo.append(functools.partial(setattr, nn, 'Tanh', nn.Tanh))
        def f(x):
            from minigrad.nn import Tanh
            return Tanh()(x)
        ---
        nn.Tanh = nn.Sigmoid""",
    "import inside": "def f(x):\n    import math\n    return x * math.sqrt(4)",
    "a new sentinel": "f = lambda x: (x * 2, object())\nafter = lambda y, token: seen.extend([token, len({*seen, token})])",
    "a submodule that is only in sys.modules": """
        import sys
        config = types.ModuleType('stub.config')
        sys.modules.update({'stub': types.ModuleType('stub'), 'stub.config': config})
        undo.append(lambda: (sys.modules.pop('stub'), sys.modules.pop('stub.config')))
        config.w = 1
        def f(x):
            from stub import config
            return x * config.w
        ---
        config.w = 5""",
    "a layer patched by exec in its own module": """
        undo.append(lambda old=nn.Linear.forward: setattr(nn.Linear, 'forward', old))
        names = {**vars(__import__('sys').modules[nn.Linear.__module__]), 'seen': seen}
        exec(compile('def forward(self, x): return seen.append(1) or x * 2', names['__file__'], 'exec'), names)
        nn.Linear.forward, layer = names['forward'], nn.Linear(3, 3)
        f = lambda x: layer(x)""",
    "a finalizer in a cycle": """
        import gc
        class Scope:
            def __init__(self): self.itself = self
            def __del__(self): seen.append(1)
        f = lambda x: (Scope(), x * 2)[1]
        ---
        after = lambda *results: gc.collect(1)""",
    "a layer put into the library, by a computed name": """
        F.mine, name = nn.LeakyReLU(0.1), 'mine'
        undo.append(lambda: delattr(F, 'mine'))
        f = lambda x: getattr(F, name)(x)
        ---
        F.mine.negative_slope = 0.5""",
    "a computed name that leads to the globals": "w, name, g = 2, '__globals__', lambda: 0\nf = lambda x: x * getattr(g, name)['w']\n---\nw = 5",
    "NumPy's clock": "f = lambda x: x * int(np.datetime64('now') > np.datetime64('2000'))",
    "a warning of the optimizer": """
        warnings.simplefilter('ignore')
        p = nn.Parameter(mg.ones(1))
        def f(x):
            try: mg.optim.SGD([p, p], lr=1)
            except UserWarning: return x * 2
            return x * 3
        ---
        warnings.simplefilter('error')""",
    "a kernel with state, for an op that is alone": """
        scale = [1]
        undo.append(mg.register_kernel('tanh', 'cpu', lambda a: np.tanh(a) * scale[0], in_compiled='alone').remove)
        def f(x):
            scale[0] = 2
            y = x.cpu().tanh()
            scale[0] = 1
            return y""",
    "an object of a class without a module, out of the library": """
        from minigrad.utils.checkpoint import checkpoint
        exec("Odd = type('Odd', (), {'w': 2})", names := {})
        f = lambda x: x * checkpoint(lambda: names['Odd']()).w""",
    "NumPy patched under an op": """
        undo.append(lambda old=np.cbrt: setattr(np, 'cbrt', old))
        op = user_op(lambda a: np.cbrt(a))
        f = lambda x: op(x) + op(x)
        ---
        np.cbrt = lambda a: seen.append(1) or a + 1""",
    "an op that borrows a built-in infer_meta": """
        w = 2
        op = user_op(lambda x: x * w, mg.core.op.OPS['exp'].infer_meta)
        f = lambda x: op(x)
        ---
        w = 3""",
    "a step every fourth call": """
        (model, opt), i = training(), 0
        def f(x):
            model(x).sum().backward()
            if (i + 1) % 4 == 0:
                opt.step(), opt.zero_grad()
            return model.weight * 1
        def after(y):
            global i
            i += 1
        ---
        ---""",
    "a bad index is caught": """
        table, ids, total = mg.randn(4, 3), mg.tensor([1, 2]), mg.zeros(3)
        def lookup(): return F.embedding(ids + 1, table).sum(0)
        def f(x):
            total.add_(x)
            try:
                with mg.no_grad():
                    row = lookup()
                    row.cpu() if row.is_cuda else None
                total.add_(row)
            except (KeyError, IndexError):
                seen.append('bad')
            return total * 1
        ---
        ids += 5
        ---
        ids -= 5""",
    "a bad index is suppressed, and its result unused": """
        ids = mg.tensor([1, 2])
        def f(x):
            with contextlib.suppress(IndexError):
                x[ids]
                return x + 1
            return x - 1
        ---
        ids += 5""",
    "an op's error is caught": """
        def checked(xp, a):
            if a[0] > 1: raise ValueError
            return a + 1
        op = user_op(checked)
        def f(x):
            try: return op(x) * 2
            except: return x
        ---
        x += 1""",
    "an op's assertion": """
        def checked(xp, a):
            assert a[0] < 3
            return a + 1
        op, total = user_op(checked), mg.zeros(3)
        def f(x):
            with contextlib.suppress(AssertionError): op(total.add_(x))
            return total * 1""",
    "an op that keeps its input": """
        op, total = user_op(lambda xp, a: kept.append(a) or a * 2), mg.zeros(3)
        kept, f = [], lambda x: op(total.add_(x)) + op(total + 1)
        after = lambda y: (op(total), seen.append([a.tolist() for a in kept]))""",
    "an op that writes to its attribute": """
        op = user_op(lambda xp, a, *, log: log.append(len(log)) or a * 2, lambda x, *, log: x)
        f = lambda x: op(x, log=seen) + op(x, log=seen)""",
    "an op with attributes on its function": """
        def counted(xp, a):
            counted.calls += 1
            return a * counted.calls
        counted.calls, op = 0, user_op(counted)
        f = lambda x: op(x) + op(x)""",
    "an op whose helper is switched": """
        change, op = abs, user_op(lambda xp, a: change(a))
        def f(x):
            global change
            change = lambda a: -a
            y, change = op(x), abs
            return y""",
    "an op that waits for a compiled call": """
        def waits(xp, a):
            with ThreadPoolExecutor(1) as pool:
                return a + pool.submit(lambda: inner(mg.ones((), device='cpu')).item()).result(60)
        inner, op = wrap(lambda x: x * 2), user_op(waits)
        f = lambda x: op(x + 1)""",
    "a kernel with state for a built-in op": """
        def shifted(a, b, **attrs):
            seen.append(shift)
            return a @ b + np.float32(shift)
        mg.register_kernel('matmul', 'cpu', shifted)
        shift, model = 0, nn.Linear(3, 3).cpu()
        undo.append(lambda: mg.device('cpu').kernels['matmul'][0].remove())
        def f(x):
            global shift
            shift = 1
            y, shift = model(x.cpu()[None]), 0
            return (y - model(x.cpu()[None]) * 2).sum()
        after = lambda loss: loss.backward() or seen.append(model.weight.grad.clone())""",
    "a kernel that accepts by a global": """
        on, model = True, nn.Linear(3, 3).cpu()
        undo.append(mg.register_kernel('matmul', 'cpu', lambda a, b, **attrs: a @ b * 2, accepts=lambda *a, **k: on).remove)
        f = lambda x: model(x.cpu()[None])
        ---
        on = False""",
    "a kernel that comes and goes inside": """
        model = nn.Linear(3, 3).cpu()
        def f(x):
            before = model(x.cpu()[None])
            kernel = mg.register_kernel('matmul', 'cpu', lambda a, b, **attrs: a @ b * 2)
            during = model(x.cpu()[None])
            kernel.remove()
            return before, during""",
    "an op that is given state": """
        def forward(xp, a): return a + 1
        op = user_op(forward)
        f = lambda x: op(x) + op(x)
        ---
        forward.__code__ = (lambda xp, a: seen.append(0) or a + len(seen)).__code__""",
    "autograd inside an op": """
        def forward(xp, a):
            (t := mg.tensor(a.tolist(), requires_grad=True, device='cpu')).square().sum().backward()
            return xp.asarray(t.grad.numpy())
        op = user_op(forward)
        f = lambda x: op(x + 1)""",
    "a bad pick is caught": """
        n = mg.tensor(1)
        def f(x):
            try: return x[n].cpu()
            except IndexError: return None
        ---
        n += 5""",
    "tensors and arrays as settings": """
        p, eps, w = mg.tensor([0.5]), np.array(0.5), mg.ones(3, requires_grad=True)
        def f(x):
            y = F.layer_norm(F.dropout(x * w, p), (3,), eps=eps) + F.rms_norm(x * w, (3,), eps=p)
            p.mul_(0.5), np.multiply(eps, 0.5, out=eps)
            return y, mg.autograd.grad(y[0], w)""",
    "bad probabilities are caught": """
        def f(x):
            try: return mg.multinomial((x * 1e9).softmax(0), 1)
            except ValueError: return None
        ---
        x *= math.nan
        ---
        x = mg.tensor([1.0, 0.0, 0.0])""",
    "a method patched under a composite": """
        undo.append(lambda log=mg.Tensor.log: setattr(mg.Tensor, 'log', log))
        f = lambda x: F.log_softmax(x.cpu(), 0)
        ---
        k, mg.Tensor.log = 2, lambda self: seen.append(k) or self * k
        ---
        k = 3""",
    "a method patched for a moment": """
        def f(x):
            log, mg.Tensor.log = mg.Tensor.log, lambda self: seen.append(0) or self * 2
            try: return F.log_softmax(x.cpu(), 0)
            finally: mg.Tensor.log = log""",
    "a method patched after its use": """
        def f(x):
            y = F.log_softmax(x.cpu(), 0)
            mg.Tensor.log = lambda self: self * 2
            return y
        undo.append(after := lambda *y, log=mg.Tensor.log: setattr(mg.Tensor, 'log', log))""",
    "a pool of free slots": "m = Scaled(_free={0, 1, 2})\ndef f(x):\n    m._free.add(slot := m._free.pop())\n    return x[slot] * 2",
    "NumPy prints its errors": "undo.append(lambda old=np.seterr(all='print'): np.seterr(**old))\na = np.ones(1)\nf = lambda x: x * float((a / a)[0])",
    "an op that draws": "op = user_op(lambda xp, a: a + np.float32(np.random.rand()))\nf = lambda x: op(x) - op(x)",
    "an op that is given a generator": """
        op, rng = user_op(lambda xp, a, *, rng: a + rng.uniform(0, 1), lambda x, *, rng: x), random.Random(0)
        f = lambda x: op(x, rng=rng) - op(x, rng=rng)""",
    "an op that counts": "op = user_op(lambda xp, a: seen.append(0) or a + 1)\nf = lambda x: (op(x), seen.append(1), op(x))[0]",
    "an op that reads what the call changes": """
        k, w = 1, mg.ones(3, requires_grad=True)
        op = user_op(lambda xp, a: a * k)
        def f(x):
            global k
            k = 3
            y = op(w.mul(x).exp())
            k = 1
            return y + op(x)
        after = lambda y: y.sum().backward() or seen.append(w.grad.clone())""",
    "a warning of the library's": """
        catcher = warnings.catch_warnings(record=True)
        caught = catcher.__enter__()
        undo.append(catcher.__exit__), warnings.filterwarnings('always', 'softmax')
        f = lambda x: F.softmax(x)
        after = lambda y: seen.append(sum('no dim' in str(each.message) for each in caught))""",
    "a class that has no hash": """
        class Odd(type): __eq__ = lambda a, b: a is b
        class Config(metaclass=Odd): w = 2
        config = types.SimpleNamespace(w=1)
        f = lambda x, given=config: (x * config.w * given.w, type(config)())
        ---
        config = Config()
        ---
        Config.w = 3
        ---
        arguments = lambda: (x, config)""",
    "a counter of its own": "n = 0\ndef f(x):\n    global n\n    n += 1\n    return x * (n % 4 == 0)\n---",
    "a schedule that starts flat": """
        i, f = 0, lambda x: x * max(1, i - 5)
        def after(y):
            global i
            i += 1
        ---
        ---""",
    "a number that is also looked at": """
        w, f = 0.5, lambda x: x * w + (100 if w > 9 else 0)
        def after(y):
            global w
            w *= 1.5
        ---
        ---""",
    "a number that is also multiplied with a number": """
        w, times = 0.5, lambda v: v * w
        f = lambda x: (times(x), times(2))
        def after(*y):
            global w
            w *= 1.5
        ---
        ---""",
    "position in a cache": """
        class Cache: pos = 0
        cache = Cache()
        arguments = lambda: (x, cache)
        def f(x, cache):
            cache.pos += 1
            return x * cache.pos
        ---""",
    "rebinding inside arguments": """
        @dataclasses.dataclass
        class State: h: object
        given = [x], {0: x}, State(x)
        arguments = lambda: given
        def f(a, b, c):
            a[0], b[0], c.h = a[0] + 1, b[0] * 2, c.h - 1
        after = lambda: seen.append([given[0][0], given[1][0], given[2].h])""",
    "argument returned": "batch = [x]\narguments = lambda: (batch,)\nf = lambda b: (b, b[0] + 1)\nafter = lambda b, y: seen.append(b is batch)",
    "NumPy's generator": "rng = np.random.default_rng(0)\nf = lambda x: x * 2 if rng.random() < 0.3 else x + 1\n" + "---\n" * 5,
    "global generators": "f = lambda x: x * random.random() + np.random.rand()",
    "iterator": "numbers = itertools.count()\nf = lambda x: x * next(numbers)",
    "generator": "numbers = (i for i in range(99))\nf = lambda x: x * next(numbers)",
    "queue behind a decorator": "import queue\nq = queue.Queue()\n[*map(q.put, range(99))]\nget = mg.no_grad()(q.get)\nf = lambda x: x * get()",
    "a seed that nobody can foresee": "f = lambda x: (x + 1, mg.Generator().seed() > -1)",
    "rate popped and set": "g = training()[1].param_groups[0]\ndef f(x):\n    g['lr'] = g.pop('lr') / 2\n    return x * g['lr']",
    "dict with attributes as the result": """
        class Out(dict): __getattr__ = dict.__getitem__
        w = mg.ones(3, requires_grad=True)
        f = lambda x: Out(y=w * x * (x * 2).sum().item())
        after = lambda out: seen.append([out.y, len(out)])""",
    "hidden in C": "draw = collections.defaultdict(random.random)\nf = lambda x: x * draw[0] + draw.pop(0)",
    "file": "log = io.StringIO()\nf = lambda x: print('step', x * 2, file=log) or x\nafter = lambda y: seen.append(log.getvalue())",
    "large array": "a = np.ones(100_000, np.float32)\nf = lambda x: x * float(a[0])\n---\na[0] = 5",
    "thread-local": "local = threading.local()\nlocal.w = 1\nf = lambda x: x * local.w\n---\nlocal.w = 5",
    "cached function": "g = functools.cache(lambda: mg.ones(3) * w)\nw, f = 1, lambda x: x * g()\n---\nw = 5\ng.cache_clear()",
    "eval": "w, f = 1, lambda x: x * eval('w') + globals()['w']\n---\nw = 5",
    "list of losses": "f = lambda x: seen.append((x * x).sum())",
    "cache that grows": """
        m = Scaled(k=mg.zeros(0, 3))
        def f(x):
            m.k = mg.cat([m.k, (x * len(m.k))[None]])
            return (m.k @ x).softmax(0) @ m.k
        """ + "---\n        " * 8,
    "scheduler": """
        model, opt = training()
        scheduler = mg.optim.lr_scheduler.ExponentialLR(opt, 0.5)
        def f(x):
            model(x).sum().backward()
            opt.step(), opt.zero_grad(), scheduler.step()
            return model.bias * 1, scheduler.get_last_lr()
        ---""",
    "hook that records": """
        model, opt = training()
        model.register_forward_hook(lambda module, args, y: seen.append(y.softmax(0)))
        f = lambda x: model(x).square().sum()
        def after(loss):
            (loss + seen[-1][0]).backward()
            opt.step(), opt.zero_grad()""",
    "gradient of what a hook records": """
        model, maps = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)), []
        model[1].register_forward_hook(lambda module, args, y: maps.append(y))
        f = lambda x: model(x).sum()
        after = lambda score: seen.append(mg.autograd.grad(score, maps.pop()))""",
    "retain_grad on an argument": """
        w, given = mg.ones(3, requires_grad=True), []
        def arguments():
            given.append(h := w * x)
            if len(given) < 5: h.retain_grad()
            return (h,)
        f = lambda h: h.retain_grad() or (h * h).sum()
        after = lambda loss: loss.backward() or seen.append(given[-1].grad)
        ---""",
    "new object as the result": "class Out:\n    def __init__(self, y): self.y = y\nf = lambda x: Out(x + 1)\nafter = lambda out: seen.append(out.y)",
    "mode left switched": "f = lambda x: mg.set_grad_enabled(False) and None\nafter = lambda: seen.append(mg.is_grad_enabled()) or mg.set_grad_enabled(True)",
    "tensor as alpha": "p, alpha = mg.ones(3), mg.tensor(2.0)\nf = lambda x: p.add(x, alpha=alpha * 2)\n---\nalpha -= 1.5",
    "item and a branch": """
        model, opt = training()
        def f(x):
            loss = model(x).sum()
            seen.append(round(loss.item(), 4))
            (loss if loss > 0 else -loss).backward()
            opt.step(), opt.zero_grad()
        ---""",
    "router": """
        gate, experts = nn.Linear(1, 2), nn.ModuleList(nn.Linear(1, 1) for _ in range(2))
        arguments = lambda: (mg.randn(6, 1),)
        def f(x):
            share, chosen = gate(x).softmax(1).max(1)
            out = mg.zeros_like(x)
            for i, expert in enumerate(experts):
                (rows,) = (chosen == i).nonzero(as_tuple=True)
                out = out.index_add(0, rows, expert(x[rows]) * share[rows, None])
            return out.square().sum()
        def after(loss):
            loss.backward()
            seen.append([p.grad.clone() for p in (*gate.parameters(), *experts.parameters())])
        ---""",
    "another thread reads": """
        total = mg.zeros(3)
        def f(x):
            y = total.add_(x) * 2
            with ThreadPoolExecutor(1) as pool:
                seen.append(pool.submit(lambda: (y + total).tolist()).result())
            return y + 1""",
    "save and load inside": """
        def f(x):
            mg.save({"y": x * 2}, file := io.BytesIO())
            return mg.load(io.BytesIO(file.getvalue()), map_location=x.device)["y"] + 1""",
    "profile inside": """
        def f(x):
            y = x * 2
            with mg.profile() as p:
                y = y.exp()
            return y + 1, p.launches""",
}  # fmt: skip


def observe(program, wrap):
    first, *changes = textwrap.dedent(program).split("---")
    names, observed = {"wrap": wrap, "undo": [], "after": lambda *results: None}, []
    try:
        exec(PRELUDE + first, names)
        function = wrap(names["f"])
        for change in ["", *changes]:
            exec(change.strip(), names)
            for _ in range(3 if change else 4):
                observed += flat(result := function(*names["arguments"]()))
                names["after"](*(result if type(result) is tuple else [] if result is None else [result]))
        observed += flat(names["seen"])
        counts = wrap is mg.compile and getattr(function, "forward", function)._jit.history.counts
        before = counts and counts["replayed"]
        for _ in range(20):
            result = function(*names["arguments"]())
            names["after"](*(result if type(result) is tuple else [] if result is None else [result]))
        return observed + flat(result), counts and counts["replayed"] > before, function
    finally:
        for undo in names["undo"]:
            undo()


@pytest.mark.parametrize("name", REPLAYED | RERUN)
@pytest.mark.slow
def test_compiled_equals_plain(device, name, registries):
    program = (REPLAYED | RERUN)[name]
    wanted, _, _ = observe(program, lambda function: function)
    got, replays, function = observe(program, mg.compile)
    assert_same(got, wanted)
    assert replays == (name in REPLAYED), getattr(function, "forward", function)._jit.history.causes


@pytest.mark.slow
def test_a_step_replays_after_the_library_has_changed_on_disk(tmp_path):
    shutil.copytree(Path(mg.__file__).parent, tmp_path / "minigrad")
    for part in (mg.ops, mg.devices):
        shutil.copytree(part.__path__[0], tmp_path / part.__name__.replace(".", "/"), dirs_exist_ok=True)
    script = """if True:
        import os, pathlib, minigrad as mg
        assert mg.__file__.startswith(os.getcwd())
        layer = mg.nn.Linear(2, 2)
        os.remove("minigrad/nn/layers.py")
        pathlib.Path("minigrad/core/tensor.py").write_text("(")
        step = mg.compile(lambda x: layer(x).sum())
        [step(mg.ones(2)) for _ in range(4)]
        assert step._jit.history.counts["replayed"] == 3"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("module", [*(f"minigrad.{name}" for name in TRUST), *PASSES_NAMES_ON])
def test_the_modules_that_a_watch_knows_by_name_exist(module):
    """One that has moved would be trusted like its package, in silence."""
    assert importlib.util.find_spec(module) is not None


def test_on_a_python_that_is_too_new_nothing_is_replayed(monkeypatch):
    monkeypatch.setattr("minigrad.jit.proof.watch.NEWEST_PYTHON", (3, 10))
    double = mg.compile(lambda x: x * 2)
    assert [double(mg.full((1,), float(i))).item() for i in range(4)] == [0, 2, 4, 6]
    report = double.explain(mg.ones(1))
    assert (double._jit.history.counts["replayed"], double.compilations, report.mode) == (0, 1, "re-run")
    assert "newer than 3.10" in report.why[0]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="sys.monitoring is newer")
@pytest.mark.parametrize("tool", ["DEBUGGER_ID", "COVERAGE_ID"])
def test_under_a_monitoring_tool_the_python_runs(tool):
    double, counts = mg.compile(lambda x: x * 2), []
    for _ in range(4):
        double(mg.ones(1))
    sys.monitoring.use_tool_id(getattr(sys.monitoring, tool), "a tool")
    try:
        for _ in range(3):
            counts.append(double._jit.history.counts["replayed"])
            assert double(mg.ones(1)).item() == 2
    finally:
        sys.monitoring.free_tool_id(getattr(sys.monitoring, tool))
    assert counts == [3, 3, 3]


@pytest.mark.skipif(sys.version_info < (3, 13), reason="a property has no name yet")
def test_a_propertys_name_is_guarded():
    size = property(lambda self: 2)
    scaled = mg.compile(lambda x: x * len(size.__name__))
    for name in ["a"] * 4 + ["abc"]:
        size.__name__ = name
        assert scaled(mg.ones(1)).item() == len(name)
    assert scaled._jit.history.counts["replayed"]


@pytest.mark.skipif(sys.version_info < (3, 14), reason="the option is newer")
def test_warning_filters_that_belong_to_a_context():
    script = """if True:
        import warnings, numpy as np, minigrad as mg
        zero = np.float64(0)
        @mg.compile
        def f(x):
            try: return x * float(np.isinf(1 / zero))
            except RuntimeWarning: return x * 5
        warnings.simplefilter("ignore")
        assert [f(mg.ones(1)).item() for _ in range(6)] == [1] * 6 and f._jit.history.counts["replayed"]
        with warnings.catch_warnings(action="error"):
            assert f(mg.ones(1)).item() == 5"""
    subprocess.run([sys.executable, "-X", "context_aware_warnings=1", "-c", script], check=True)


def test_under_a_debugger_the_python_runs():
    lines, double = [], mg.compile(lambda x: x * 2)

    def debugger(frame, event, argument):
        lines.extend([frame.f_lineno] * (frame.f_code.co_name == "<lambda>" and frame.f_globals is globals()))

    before = sys.gettrace()
    sys.settrace(debugger)
    try:
        assert [double(mg.ones(1)).item() for _ in range(4)] == [2] * 4
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(before)
    assert (len(lines), double.compilations) == (4, 1)
