#include "failures.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct plan {
    char name[64];
    long nth, seen; /* nth is 0 for every call */
    int failures;
} plan;

bool sim_request_failure(const char *request) {
    struct plan next = {0};
    const char *text = request ? request : "";
    const size_t length = strcspn(text, ":");
    if (length >= sizeof next.name) {
        return false;
    }
    memcpy(next.name, text, length);
    if (text[length]) {
        char *end = NULL;
        next.nth = strtol(text + length + 1, &end, 10);
        if (*end || next.nth < 1 || length == 0) {
            return false;
        }
    }
    pthread_mutex_lock(&lock);
    plan = next;
    pthread_mutex_unlock(&lock);
    return true;
}

int sim_failures(void) {
    pthread_mutex_lock(&lock);
    const int failures = plan.failures;
    pthread_mutex_unlock(&lock);
    return failures;
}

bool sim_call_fails(const char *name) {
    pthread_mutex_lock(&lock);
    const bool named = strcmp(plan.name, name) == 0 || strcmp(plan.name, "any") == 0;
    const bool fails = named && (++plan.seen == plan.nth || plan.nth == 0);
    plan.failures += fails;
    pthread_mutex_unlock(&lock);
    return fails;
}
