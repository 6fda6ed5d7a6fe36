"""A mixture of experts with one on each rank. Tokens reach theirs by uneven all-to-alls. Its argument is the steps."""

import sys

import torch
import torch.distributed as dist
from sharing import join, print_loss

WIDTH, LAYERS = 128, 2


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(context, tokens, sent, received):
        context.splits = received, sent
        result = tokens.new_empty(sum(received), WIDTH)
        dist.all_to_all_single(result, tokens.contiguous(), received, sent)  # exchange
        return result

    @staticmethod
    def backward(context, gradient):
        return Exchange.apply(gradient, *context.splits), None, None


def through_experts(tokens, router, expert):
    weights, choices = router(tokens).softmax(-1).max(-1)
    order, sent = choices.argsort(stable=True), choices.bincount(minlength=world)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent)  # counts
    sent, received = sent.tolist(), received.tolist()
    results = Exchange.apply(expert(Exchange.apply(tokens[order], sent, received)), received, sent)
    return tokens + weights[:, None] * results[order.argsort()]


rank, world = join()
torch.manual_seed(0)
routers = torch.nn.ModuleList(torch.nn.Linear(WIDTH, world) for _ in range(LAYERS)).cuda()
torch.manual_seed(1 + rank)
experts = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)).cuda()
optimizer = torch.optim.SGD([*routers.parameters(), *experts.parameters()], lr=1e-2)

for step in range(int(sys.argv[1])):
    tokens = torch.randn(200 + 8 * int(torch.randint(40, ())), WIDTH, device="cuda", requires_grad=True)
    for router, expert in zip(routers, experts, strict=True):
        tokens = through_experts(tokens, router, expert)
    loss = tokens.square().mean()
    loss.backward()
    for router in routers:
        dist.all_reduce(router.weight.grad)  # routers
    optimizer.step()
    optimizer.zero_grad()
    print_loss(rank, step, loss)
dist.destroy_process_group()
