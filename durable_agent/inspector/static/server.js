// Fetches a page from the inspector, and returns either the page or the reason why there is none.

const SIGNED_OUT = "You are no longer signed in: the inspector was restarted, or your session ended.";

export async function ask(address, options = {}) {
  try {
    // A redirect can lead only to the login page of the service that the inspector is mounted in.
    const response = await fetch(address, { redirect: "manual", signal: AbortSignal.timeout(10000), ...options });
    if (response.type === "opaqueredirect") return { refusal: SIGNED_OUT };
    const text = await response.text();
    const page = new DOMParser().parseFromString(text, "text/html");
    if (response.status >= 500) return {};
    const problem = page.getElementById("problem")?.textContent;
    if (problem || !page.getElementById("main")) return { refusal: problem ?? SIGNED_OUT };
    return { page, text };
  } catch {
    return {};
  }
}
