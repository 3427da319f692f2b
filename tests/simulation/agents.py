"""What the callers do. An agent wants one operation, and calls again until it is told how that ended."""

import asyncio
from math import inf

from tests.simulation.clients import Client, Intent, Request
from tests.simulation.kinds import MIB, RESUMING, AtDeadline
from tests.simulation.upstream import TOOLS, Plan
from tests.simulation.users import BEHIND_A_GATEWAY, NAMES

MOST_REFUSALS = 7

_TOOLS = {"flash": 12, "flash_after_a_while": 2, "flash_if_confirmed": 1, "slow": 3, "quick": 2}
_LONG_SECONDS = 60
_LONG_WAIT_SECONDS = 30
_MOST_RUNS = 4
"""Someone in the lab stops an agent whose every answer is lost, and which would otherwise go on for ever."""


class Agent:
    def __init__(self, lab, chance, board, user=None):
        self.lab, self.world, self.chance, self.board = lab, lab.world, chance, board
        self.client = lab.client(user or chance.choice(NAMES), chance.choice(lab.kinds))
        [self.tool] = chance.choices(list(_TOOLS), _TOOLS.values())
        self.intent = Intent(self._plan())

    def one_of(self, *values):
        return self.chance.choice(values)

    def start(self, intent=None, client=None):
        intent = intent or self.intent
        intent.is_pursued = True
        return self.world.spawn(self._pursue(intent, client or self.client))

    async def midway(self):
        """The request that is waiting at some moment in the operation, if one is."""
        seconds = min(self.intent.plan.seconds, 6)
        await self.world.sleep(self.one_of(0.003, 0.02, seconds, *[self.chance.uniform(0, seconds + 1)] * 4))
        return next((each for each in self.intent.requests[-1:] if each.is_waiting and each.streams), None)

    def make_long(self):
        self.tool = self.one_of("flash", "flash", "flash", "flash_after_a_while")
        self.intent.plan = Plan(_LONG_SECONDS)

    def _plan(self):
        if self.tool == "quick":
            return Plan(self.one_of(0, 0.05, 0.5))
        plan = Plan(self.chance.uniform(0, self.one_of(3, 3, 7, 7, 12)))
        if self.chance.random() < 0.02:  # The operation ends around the client's deadline.
            plan.seconds = min(self.client.kind.deadline, 30) * self.chance.uniform(0.95, 1.2)
        if self.chance.random() < 0.1:
            plan.status = self.one_of("failed", "cancelled", "forgotten") if TOOLS[self.tool] < inf else "failed"
        plan.forgets_after = self.one_of(*[inf] * 9, 9)
        plan.reports_progress = self.chance.random() < 0.3
        plan.padding = MIB * (self.chance.random() < 0.02 and self.client.kind.largest_event < inf)
        if self.chance.random() < 0.015:
            plan.padding, plan.transfer_seconds = plan.padding or MIB // 3, self.one_of(0.5, 3, 8)
        return plan

    async def _pursue(self, intent, client):
        refusals, waiting_since = 0, None
        while True:
            await client.connect()
            arguments = self.one_of({}, {}, {"verify": True})
            request = Request(client, self.tool, self.board, intent=intent, arguments=arguments)
            request.loses_next_answer = self.chance.random() < 0.03
            request.thinks_for = self.one_of(0.01, 0.5, 4)
            if intent.plan.withdraws_after < inf:
                request.thinks_for, request.refuses_questions = intent.plan.withdraws_after + 8, True
            await request.ending
            answer = request.answers[0] if request.answers else None
            refused = bool(answer and answer.kind == "not_started")
            refusals += refused
            if request.cancelled_at < inf or (answer and not answer.invites_a_repeat) or refusals == MOST_REFUSALS:
                break
            waiting_since = waiting_since or request.sent_at
            has_queued_in_vain = refused and request.ended_at > waiting_since + _LONG_WAIT_SECONDS
            if has_queued_in_vain or len(intent.executions) == _MOST_RUNS:
                break
            if request.outcome != "still_running":  # One wait goes on through its hand-offs.
                waiting_since = None
            await self.world.sleep(1.6**refusals if refused else self._pause_after(request))
            if client.kind.renews_session or self.chance.random() < 0.1:
                for each in intent.requests:
                    each.cut(away=inf)
                client = Client(self.world, client.user, client.kind)
        intent.is_pursued = False

    def _pause_after(self, request):
        if not request.streams or request.streams[-1].status not in (None, 200):
            return 1
        if request.timed_out_at < inf:
            return self.one_of(0.01, 0.05, 0.12) * min(request.client.kind.deadline, 30)
        return self.one_of(0.002, 0.1, 1, 3, 6)


# What may happen to an agent


async def waits(agent):
    await agent.start()


async def is_cut(agent):
    pursuit = agent.start()
    if request := await agent.midway():
        request.cut(agent.one_of(0, 1, 1, 8), agent.one_of(0, 0, 3))
    await pursuit


async def resumes_from_an_old_id(agent):
    pursuit = agent.start()
    if (request := await agent.midway()) and request.event_ids and request.client.kind.resumes:
        request.resume(request.event_ids[0])
    await pursuit


async def gives_up_and_repeats(agent):
    pursuit = agent.start()
    if request := await agent.midway():
        if request.session and agent.chance.random() < 0.4:
            request.cancel(timed_out=True, hangs_up=agent.one_of(True, False))
        else:
            request.cut(inf, agent.one_of(0, 0, 0, 3))
    await pursuit


async def calls_again_on_purpose(agent):
    await agent.start()
    await agent.world.sleep(agent.one_of(0.001, 0.001, 0.05, 1, 5))
    await agent.start(Intent(agent.intent.plan))


async def calls_twice_at_once(agent):
    if agent.client.kind.at_deadline is AtDeadline.KEEPS_READING:  # Nobody could tell its twin from its retry.
        agent.client = agent.lab.client(agent.client.user.name, RESUMING)
    first = agent.start()
    await agent.world.sleep(agent.one_of(0, 0.01, 0.5))
    await agent.start(Intent(agent.intent.plan))
    await first


async def is_asked(agent):
    agent.tool = "flash"
    agent.intent.plan = Plan(agent.chance.uniform(1, 4), asks_after=agent.chance.random())
    await agent.one_of(waits, waits, is_cut, gives_up_and_repeats)(agent)


async def refuses_a_withdrawn_question(agent):
    agent.tool = "flash"
    agent.intent.plan = Plan(22, asks_after=0.1, withdraws_after=5)
    await agent.start()


async def cancels(agent):
    if agent.client.kind.is_modern or agent.chance.random() < 0.7:
        agent.make_long()
    pursuit = agent.start()
    if request := await agent.midway():
        request.cancel(hangs_up=agent.one_of(True, False))
    await pursuit
    await agent.world.sleep(50 if agent.client.kind.is_modern else 20)


async def has_a_joiner_that_cancels(agent):
    agent.tool, agent.intent.plan = "flash", Plan(min(agent.world.settings.rejoin_after_seconds, 10) + 8)
    pursuit = agent.start()
    await agent.world.sleep(agent.intent.plan.seconds - 7)
    joiner = Client(agent.world, agent.client.user, RESUMING)
    await joiner.connect()
    request = Request(joiner, agent.tool, agent.board, intent=Intent(agent.intent.plan))
    await agent.world.sleep(2)
    if request.is_waiting:
        request.cancel()
    await pursuit


async def has_a_rival(agent):
    """Another user makes the very same call, while this one is away."""
    names = agent.one_of(BEHIND_A_GATEWAY, NAMES)
    user, other = agent.chance.sample(names, 2)
    agent.client = agent.lab.client(user, agent.client.kind)
    pursuit = agent.start()
    if request := await agent.midway():
        request.cut(away=6)
        await agent.world.sleep(agent.one_of(0.05, 1))
        await agent.start(Intent(agent.intent.plan), agent.lab.client(other, agent.client.kind))
    await pursuit


async def has_an_intruder(agent):
    """Another user, with a token of their own, has seen this one's event ids and perhaps its session id."""
    user, other = agent.chance.sample([each for each in NAMES if each not in ("nobody", *BEHIND_A_GATEWAY)], 2)
    agent.client, intruder = (agent.lab.client(each, agent.client.kind) for each in (user, other))
    pursuit = agent.start()
    await intruder.connect()
    request = await agent.midway()
    if request and request.executions:  # Until a call has started, its session may use any token that works.
        stolen = {"mcp-session-id": request.session}
        if request.event_ids:
            intruder.send(None, None, agent.one_of(stolen, {}) | {"last-event-id": request.event_ids[0]})
        if request.session:
            intruder.send(None, {"method": "notifications/cancelled", "params": {"requestId": request.id}}, stolen)
    await pursuit


async def shares_its_board(agent):
    """Several users each want their own image on one board. An operator frees it when a caller is left in doubt."""

    async def take_a_turn(name, delay):
        colleague = Agent(agent.lab, agent.chance, agent.board, name)
        colleague.intent.image = f"image of {name}"
        if colleague.intent.plan.seconds > 3 or agent.chance.random() < 0.5:
            colleague.tool, colleague.intent.plan = "flash", Plan(agent.chance.uniform(0, 3))
        await agent.world.sleep(delay)
        await agent.one_of(waits, waits, waits, waits, is_cut, gives_up_and_repeats)(colleague)
        if colleague.intent.requests[-1].outcome in ("unknown", "vanished"):
            await agent.world.sleep(4)
            await agent.world.operator.release_if_idle(agent.board)

    names = agent.chance.sample(NAMES, agent.one_of(2, 3, 4))
    await asyncio.gather(*(take_a_turn(name, agent.chance.uniform(0, 2)) for name in names))


async def finds_its_board_held(agent):
    hold = agent.world.spawn(agent.world.operator.hold(agent.board, agent.one_of(1, 4)))
    await agent.world.sleep(agent.one_of(0, 0.01, 0.5))
    await agent.start()
    await hold


async def meets_an_impatient_gateway(agent):
    """A gateway in front of the upstream answers for a tool that is still working. Then a colleague calls."""
    agent.tool, agent.intent.plan = "slow", Plan(6, gateway_answer=agent.one_of(403, 413, -32001))
    await agent.start()
    colleague = agent.lab.client(agent.chance.choice(NAMES), agent.client.kind)
    await agent.start(Intent(Plan(1), image="another image"), colleague)


STORIES = {
    waits: 30,
    is_cut: 12,
    resumes_from_an_old_id: 2,
    gives_up_and_repeats: 20,
    calls_again_on_purpose: 8,
    calls_twice_at_once: 3,
    is_asked: 6,
    refuses_a_withdrawn_question: 1,
    cancels: 5,
    has_a_joiner_that_cancels: 1,
    has_a_rival: 4,
    has_an_intruder: 2,
    shares_its_board: 4,
    finds_its_board_held: 1,
    meets_an_impatient_gateway: 1,
}
"""With how often each is told."""
