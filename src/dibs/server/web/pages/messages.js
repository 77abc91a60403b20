// Rewords the server's messages, which are written for the command line, so that they name no flags.
// Pages use this through `sentence`, `advice` and `problem` in words.js.

/** Whole phrases, which are replaced in this order. */
const PHRASES = [
  [/^(.*) after: dibs update \S+ --time (\S+)$/, "$1 with a time limit of $2"],
  [/^(.*) after: dibs update \S+ --priority (\S+)$/, "$1 with the priority $2"],
  [/^dibs unhold \S+ releases it/, "Release it to let it start"],
  [/^(An admin can resume it) with: .*/, "$1"],
  [/^It resumes after: .*/, "Resume it to let it go on"],
  [/; `dibs why \S+` says when it will$/, ""],
  [/`dibs hold \S+` would keep/, "a hold would keep"],
  [/ This is about the first\.$/, ""],
  [/^(Ask an admin to release it) with: .*/, "$1"],
  [/^dibs retry (\S+) revives both/, "retry job $1, which revives both"],
  [/^Submitted with --preemptible,/, "If it were preemptible,"],
  [/^--pausable and --nodes cannot be used together/, "A job that needs several workers cannot be pausable"],
  [/^With --preemptible, or a --time of/, "If it were preemptible, or had a time limit of"],
  [/^With a --time that/, "With a time limit that"],
  [/^With --(cpu|mem|disk) (\S+)/, (_, name, amount) => `With ${NAMES[name]} lowered to ${amount}`],
  [/^With --resource /, "With "],
  [/--max-running of 1\b/, "limit of 1 task at a time"],
  [/--max-running of (\d+)/, "limit of $1 tasks at once"],
  [/, with --at or --asap$/, ""],
  [/ with (--at|--cancel-jobs|--force|dibs (quota set|group set|book add|book resize))\b/, ""],
  [/; dibs update \S+ --at TIME changes that$/, ""],
  [/ before the --at of /, " before the start time of "],
  [/ with --nodes or --each-worker$/, " that needs several workers"],
  [/ that --device names /, " that was chosen "],
  [/ with --device (\S+)/, " (GPU $1)"],
  [/,( as)? with either --(for|until) or --(for|until)$/, ""],
  [/^--mem-up-to, which needs a plain --mem$/, "a memory limit, which needs one size to start from"],
  [/^use --time (\S+)/, "use a time limit of $1"],
  [/ This is about the next\.$/, ""],
  [/^max-running$/, "at its limit of tasks at once"],
];
/** What the pages call the value that a flag gives. */
const NAMES = {
  asap: "the earliest slot",
  at: "start time",
  cpu: "CPUs",
  cron: "repeating",
  deadline: "deadline",
  device: "the choice of GPUs",
  disk: "disk space",
  downtime: "downtime",
  for: "length",
  gpu: "GPUs",
  "gpu-mem": "GPU memory",
  grace: "grace period",
  group: "group",
  guarantee: "the guarantee",
  "max-running": "limit of tasks at once",
  mem: "memory",
  "mem-up-to": "memory limit",
  name: "name",
  preempt: "displacing other work",
  priority: "the priority",
  "repeat-until": "the end of the series",
  "requeue-on": "requeueing",
  require: "condition",
  service: "running as a service",
  since: "start",
  time: "time limit",
  until: "end",
  user: "user",
};
const QUOTE_OR_FLAG = /(?<!\w)'[^']*'|"[^"]*"|(?<![\w-])--([a-z][a-z-]*)/g;
const FLAG_OR_COMMAND = /(?<![\w-])--[a-z]|(^|(see|run|use|with|against|or):? )dibs [a-z]|DIBS_/;

const rephrased = (text) => PHRASES.reduce((sofar, [phrase, words]) => sofar.replace(phrase, words), text);
const bare = (clause) => clause.replace(/^(; |, or )/, "");

/** Replaces flags with plain words. Quoted text, and the reason in "by ada: ...", are a user's and stay. */
export function reworded(message) {
  const [, ours, theirs] = message.match(/^(.*?)((?:\bby \S+: .*)?)$/s);
  const name = (all, flag) => (Object.hasOwn(NAMES, flag) ? NAMES[flag] : all);
  return rephrased(ours).replace(QUOTE_OR_FLAG, name) + theirs;
}

/** Keeps those clauses of a hint that can be followed without a terminal. */
export function withoutCommands(hint) {
  const clauses = rephrased(hint).split(/(?=; |, or )/);
  return bare(clauses.filter((one) => !FLAG_OR_COMMAND.test(bare(one))).join(""));
}
