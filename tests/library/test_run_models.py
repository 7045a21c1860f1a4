"""Of all the modules that a script holds, `run` draws those that train."""

import pytest

from tests.support.scripts import logged

FLOPS = 2 * 8 * (16 * 32 + 32 * 4)  # of one batch
LAYERS = ["", "0", "1", "2", "3"]
TRAINER = """
class Trainer:
    def train(self, model):
        self.optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x, y in loader: step(F.cross_entropy(model(x), y), self.optimizer)
"""

ONE_MODEL = {
    "a facade that builds another model": """
class Facade(nn.Module):
    def fit(self):
        self.template(X)
        model = mlp(); optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x, y in loader: step(F.cross_entropy(model(x), y), optimizer)
facade = Facade(); facade.template = mlp(16, 80); facade.fit()
""",
    "a facade that holds the model, and leaves it to a trainer": TRAINER
    + """
class Facade(nn.Module):
    def fit(self):
        self.model = mlp()
        Trainer().train(self.model)
facade = Facade(); facade.template = mlp(16, 80); facade.fit()
""",
    "a trainer that holds the model and its average": """
class Trainer(nn.Module):
    def fit(self):
        optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        for x, y in loader:
            step(F.cross_entropy(self.model(x), y), optimizer)
            self.average.update_parameters(self.model)
trainer = Trainer(); trainer.model = mlp()
trainer.average = torch.optim.swa_utils.AveragedModel(trainer.model); trainer.fit()
""",
    "a task that returns the loss, with an average that holds the model": """
class Task(nn.Module):
    def forward(self, x, y): return self.criterion(self.model(x), y)
task = Task(); task.criterion, task.model = nn.CrossEntropyLoss(), mlp()
task.average = nn.ModuleList([task.model, copy.deepcopy(task.model).requires_grad_(False)])
optimizer = torch.optim.SGD(task.model.parameters(), 0.1)
for x, y in loader: step(task(x, y), optimizer)
""",
}


@pytest.mark.parametrize("case", ONE_MODEL)
def test_the_graph_is_of_the_model_alone(case, tmp_path):
    run = logged(tmp_path, ONE_MODEL[case])
    assert (run.recorded, run.warnings) == ([0, 9], [])
    for graph in (run.graph(), run.graph("update_9")):
        assert list(graph.modules) == LAYERS
        assert (graph.modules[""].flops, graph.findings) == (FLOPS, ())
        assert graph.modules[""].update_ratio > 0


AGENT = """
def loss_of(agent_body, head, x, y, optimizer=None): return F.cross_entropy(head(agent_body(x)), y)
def train(agent):
    optimizer = torch.optim.SGD([*agent.body.parameters(), *agent.head.parameters()], 0.1)
    for x, y in loader: step(loss_of(agent.body, agent.head, x, y), optimizer)
class Agent(nn.Module):
    def training_step(self, x, y): return loss_of(self.body, self.head, x, y)
    def update(self, x, y): step(loss_of(self.body, self.head, x, y, self.opt), self.opt)
    def fit(self): train(self)
agent = Agent(); agent.body, agent.head, agent.spare = mlp(), nn.Linear(4, 4), nn.Linear(4, 4)
"""
OPTIMIZER = "torch.optim.SGD(agent.parameters(), 0.1)"


@pytest.mark.parametrize(
    "loop",
    [
        f"opt = {OPTIMIZER}\nfor x, y in loader: step(agent.training_step(x, y), opt)",
        f"agent.opt = {OPTIMIZER}\nfor x, y in loader: agent.update(x, y)",
        "agent.fit()",
    ],
    ids=["training_step", "update", "fit"],
)
def test_a_model_that_is_entered_by_a_method_keeps_its_unused_head(loop, tmp_path):
    graph = logged(tmp_path, AGENT + loop, "--at", "0").graph()
    assert {"body", "head", "spare"} <= set(graph.modules)
    assert [(x.kind, "spare" in x.message) for x in graph.findings] == [("not run", True)]


def test_a_copy_that_runs_or_is_optimized_stays_in_the_graph(tmp_path):
    body = """
class Model(nn.Module):
    def forward(self, x): return F.mse_loss(self.student(x), self.teacher(x))
model = Model(); model.student, model.teacher, model.twin = mlp(), mlp(), mlp().eval()
model.teacher.requires_grad_(False)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x, _ in loader: step(model(x), optimizer)
"""
    assert {"student", "teacher", "twin"} <= set(logged(tmp_path, body).graph().modules)


def test_an_agents_target_network_is_no_evaluation(tmp_path):
    body = """
class Agent(nn.Module):
    def update(self, x):
        with torch.no_grad(): wanted = self.target(x + 1)
        step(F.mse_loss(self.q(x), wanted), optimizer)
agent = Agent(); agent.q, agent.target = mlp(), mlp()
optimizer = torch.optim.SGD(agent.q.parameters(), 0.1)
for x, _ in loader: agent.update(x)
"""
    run = logged(tmp_path, body)
    assert (run.recorded, run.warnings) == ([0, 9], [])
    for graph in (run.graph(), run.graph("update_9")):
        assert graph.modules["target"].flops == graph.modules["q"].flops == FLOPS


def test_a_deleted_model_is_freed_as_the_next_is_built(tmp_path):
    body = """
import weakref
model = mlp(); model(X); alive = weakref.ref(model[0].weight); del model
model = mlp(); print(alive() is None)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x, y in loader: step(F.cross_entropy(model(x), y), optimizer)
"""
    assert logged(tmp_path, body).recorded == [0, 9]
