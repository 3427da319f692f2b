// The caller that every Node driver shares. `Job` in real_clients.py says what it does.
// A driver passes `run` a function that connects for a job, and returns `{ call(signal), close() }`.

const { readFileSync, renameSync, writeFileSync } = require("node:fs");
const { setTimeout: sleep } = require("node:timers/promises");

const folder = process.argv[2];
const STAGGER_MS = 50;
const LINGER_MS = 2000;

async function callUntilSuccess(job, client, signal) {
  for (let attempt = 0; attempt < job.attempts && !signal?.aborted; attempt++) {
    await sleep(attempt && job.pause * 1000);
    try {
      const result = await client.call(signal);
      job.outcome.attempts.push({ result });
      if (!result.isError) return;
    } catch (error) {
      job.outcome.attempts.push({ error: String(error) });
    }
  }
}

async function use(job, client) {
  if (job.cancel_on) {
    const user = new AbortController();
    callUntilSuccess(job, client, user.signal);
    while (!readFileSync(job.cancel_on, "utf8").includes(job.arguments.board)) await sleep(200);
    await sleep(1000);
    user.abort();
    await sleep(LINGER_MS);
  } else {
    for (let turn = 0; turn < job.in_a_row; turn++) {
      await Promise.all(Array.from({ length: job.at_once }, () => callUntilSuccess(job, client)));
    }
  }
  await client.close();
}

async function perform(connect, job, index) {
  job.outcome = { attempts: [], progress: [], elicitations: [] };
  await sleep(index * STAGGER_MS);
  const hung = sleep(job.limit * 1000).then(() => Promise.reject(`still waiting after ${job.limit} s`));
  await Promise.race([connect(job).then((client) => use(job, client)), hung]).catch((error) =>
    job.outcome.attempts.push({ error: String(error) }),
  );
  writeFileSync(`${folder}/${index}.part`, JSON.stringify(job.outcome));
  renameSync(`${folder}/${index}.part`, `${folder}/${index}.json`);
}

async function run(connect) {
  // One job's stray rejection must not end the others.
  process.on("unhandledRejection", console.error);
  const jobs = JSON.parse(readFileSync(`${folder}/jobs.json`, "utf8"));
  await Promise.all(jobs.map((job, index) => perform(connect, job, index)));
  process.exit(0);
}

/** The options that both versions of the TypeScript SDK take for a request. */
const requestOptions = (job, signal) => ({
  signal,
  timeout: job.timeout ? job.timeout * 1000 : undefined,
  onprogress: job.progress ? (update) => job.outcome.progress.push(update) : undefined,
});

module.exports = { requestOptions, run };
