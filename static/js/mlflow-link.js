// MLflow's client prints links that name their run after a #, which the server never sees.
const [, experiment, run] = location.hash.match(/^#\/experiments\/(\w+)(?:\/runs\/(\w+))?/) ?? [];
location.replace(`${location.pathname}?${run ? `run=${run}` : experiment ? `experiment=${experiment}` : "all"}`);
