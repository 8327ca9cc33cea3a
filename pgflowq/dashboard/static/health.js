// Says on the page when it is out of date, and why.
//
// A page may refresh seldom or never, so a ping that costs next to nothing watches for an outage.
// Its interval and timeout add up to less than five seconds.
import { load } from "./requests.js";

const PING_INTERVAL_MS = 1500;
const PING_TIMEOUT_SECONDS = 3;

const banner = document.getElementById("stale");
let updatedAt = new Date();
let outage = null;
let refreshError = null;

export function isInOutage() {
  return outage !== null;
}

export function noteRefreshed() {
  updatedAt = new Date();
  noteRefreshError(null);
}

export function noteRefreshError(message) {
  refreshError = message;
  showBanner();
}

// Pings until the page is left, and calls `onRecovery` at the end of each outage.
export async function watchForOutages(url, onRecovery, startsInOutage) {
  let hasFailed = startsInOutage;
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, PING_INTERVAL_MS));
    if (document.hidden) continue;
    outage = await load(url, { timeout: PING_TIMEOUT_SECONDS }).then(
      () => null,
      (error) => error.message,
    );
    showBanner();
    if (hasFailed && !outage) onRecovery();
    hasFailed = isInOutage();
  }
}

function showBanner() {
  if (!banner) return;
  const problem = outage ?? refreshError;
  const time = updatedAt.toISOString().slice(11, 19);
  const text = problem ? `${problem} This page shows how things stood at ${time} UTC.` : "";
  // A screen reader would read the same words out again.
  if (banner.textContent !== text) banner.textContent = text;
}
